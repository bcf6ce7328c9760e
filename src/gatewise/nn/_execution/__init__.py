"""The route of a call, from a layer's arguments to a back end."""
