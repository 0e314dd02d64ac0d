"""The methods of `SceneBuilder` that add actors, robots and sensors, with a file for each."""
