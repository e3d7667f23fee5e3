"""Replay: a call that keeps coming with the same shapes runs as the bare list of torch calls and launches it made.

On its way to the device, our code asks the same questions at every call: whether a layer has a hook, which workaround
a size needs, how a shader's operands are laid out. For a small model that costs as much as the launches do. So the
answers are recorded once, and one check before each replay shows that they still hold.

segments.py finds the parts of a model's graph that can be replayed, recorder.py notes what one call of a part does,
spares.py and views.py shorten that, guard.py tells whether the module has changed since, and replayer.py decides when
to record and when to replay.
"""
