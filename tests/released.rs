//! The released version beside this one.
