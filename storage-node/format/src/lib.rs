//! Every byte that Varve stores on a device.
