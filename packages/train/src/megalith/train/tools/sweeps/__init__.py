"""`megalith train --multirun`: every combination of some settings, each in a folder of its own."""
