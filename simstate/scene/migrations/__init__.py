"""Opens the files of earlier releases, so that the rest of simstate knows only the current one."""
