"""The files of ``torch.save``: reading them without running their code, and writing them as a stream."""
