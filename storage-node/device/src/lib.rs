//! Shards and journals on one device.
