mod disks;
mod forbidden;
mod sockets;
mod tasks;
