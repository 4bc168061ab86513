"""`megalith doctor`: what each rank finds, and the report on it."""
