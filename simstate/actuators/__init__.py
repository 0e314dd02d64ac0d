"""The servos and motors that a builder puts on joints, which the engine runs at every substep."""
