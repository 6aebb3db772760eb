//! Calls to any device of the cluster, local or remote.
