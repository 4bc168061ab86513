"""The interfaces of tasks, models, evaluations, transforms, optimizers and callbacks: ours and anyone's."""
