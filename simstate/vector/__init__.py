"""Tasks and the Gymnasium envs that run them."""
