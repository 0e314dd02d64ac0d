"""All that opening a file of an earlier release takes. The rest knows only today's."""
