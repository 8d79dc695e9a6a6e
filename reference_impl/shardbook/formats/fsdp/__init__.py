"""What FSDP's trainers save: a file for each rank, or a model inside the folder of a save."""
