//! A storage node's connection to the control plane.
