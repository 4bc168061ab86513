"""What `megalith check` and `megalith data batch` print. Neither needs the run's devices."""
