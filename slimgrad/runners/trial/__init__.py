"""The --trial flag: timing a few steps of a script, and stopping it before it saves."""
