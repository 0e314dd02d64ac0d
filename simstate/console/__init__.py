"""What the `simstate` command and the training scripts share: flags, errors and videos."""
