//! Input that is read once, with targets that fail on the way.
