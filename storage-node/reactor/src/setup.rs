//! Creates a ring with the best options that the kernel has, or says why there can be none.

use std::io;

use io_uring::{IoUring, Probe, opcode};

use crate::ring::{COMPLETION_ENTRIES, SUBMISSION_ENTRIES};

const OPCODES: [(u8, &str); 8] = [
    (opcode::Read::CODE, "READ"),
    (opcode::Write::CODE, "WRITE"),
    (opcode::Fallocate::CODE, "FALLOCATE"),
    (opcode::Fsync::CODE, "FSYNC"),
    (opcode::Recv::CODE, "RECV"),
    (opcode::SendMsg::CODE, "SENDMSG"),
    (opcode::PollAdd::CODE, "POLL_ADD"),
    (opcode::AsyncCancel::CODE, "ASYNC_CANCEL"),
];

#[derive(Debug, thiserror::Error)]
pub enum ReactorError {
    #[error(
        "io_uring is forbidden here: {0}; in a container, allow io_uring_setup, io_uring_enter and io_uring_register \
         in its seccomp profile (or use Docker's --security-opt seccomp=unconfined, or in Kubernetes \
         securityContext.seccompProfile.type: Unconfined); on the host, run sysctl -w kernel.io_uring_disabled=0"
    )]
    Forbidden(io::Error),
    #[error("this kernel's io_uring lacks {0}; Varve needs Linux 5.11 or later")]
    KernelTooOld(&'static str),
    #[error("cannot set up io_uring: {0}; raise the limit on locked memory (ulimit -l) to 8 MiB or more")]
    NoMemory(io::Error),
    #[error("cannot set up io_uring: {0}")]
    Setup(io::Error),
    #[error("the system gives no random numbers: {0}")]
    NoEntropy(getrandom::Error),
}

/// Who runs the work that finishes an operation. The later it runs, the larger its batches.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TaskWork {
    /// Only when the reactor asks for completions. Linux 6.1.
    Deferred,
    /// At the thread's next system call. Linux 5.19.
    Cooperative,
    Interrupting,
}

/// The workers that run file I/O are not capped. The kernel adds one only when the others block, and under a cap
/// a hung device could hold them all.
pub(crate) fn open_ring() -> Result<IoUring, ReactorError> {
    let mut built = build(TaskWork::Deferred);
    for fallback in [TaskWork::Cooperative, TaskWork::Interrupting] {
        if built.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL)) {
            built = build(fallback);
        }
    }
    let ring = built.map_err(explain)?;
    check_abilities(&ring)?;
    // Before Linux 6.12 this fails, and a wait that spans a suspend ends late. The clock is right either way.
    let _ = ring.submitter().register_clock(libc::CLOCK_BOOTTIME);
    Ok(ring)
}

fn build(task_work: TaskWork) -> io::Result<IoUring> {
    let mut builder = IoUring::builder();
    builder.setup_cqsize(COMPLETION_ENTRIES);
    match task_work {
        TaskWork::Deferred => builder.setup_single_issuer().setup_defer_taskrun(),
        TaskWork::Cooperative => builder.setup_coop_taskrun(),
        TaskWork::Interrupting => &mut builder,
    };
    builder.build(SUBMISSION_ENTRIES)
}

fn check_abilities(ring: &IoUring) -> Result<(), ReactorError> {
    let params = ring.params();
    let features = [(params.is_feature_fast_poll(), "FAST_POLL"), (params.is_feature_ext_arg(), "EXT_ARG")];
    if let Some((_, name)) = features.into_iter().find(|(present, _)| !present) {
        return Err(ReactorError::KernelTooOld(name));
    }
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe).map_err(explain)?;
    if let Some((_, name)) = OPCODES.into_iter().find(|(code, _)| !probe.is_supported(*code)) {
        return Err(ReactorError::KernelTooOld(name));
    }
    // A seccomp profile may allow a ring to be made, yet not to be entered.
    ring.submit().map(drop).map_err(explain)
}

fn explain(error: io::Error) -> ReactorError {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => ReactorError::Forbidden(error),
        Some(libc::ENOMEM) => ReactorError::NoMemory(error),
        _ => ReactorError::Setup(error),
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::net::UnixStream, rc::Rc, time::Duration};

    use futures_util::FutureExt;

    use super::*;
    use crate::ring::{Handle, Ring};

    #[test]
    fn the_modes_for_older_kernels_work_too() {
        for mode in [TaskWork::Cooperative, TaskWork::Interrupting] {
            let ring = Rc::new(Ring::new(build(mode).unwrap()));
            let (near, mut far) = UnixStream::pair().unwrap();
            let handle = Handle::pollable(near);
            let mut readable = Box::pin(ring.ready(&handle, libc::POLLIN));
            assert!(readable.as_mut().now_or_never().is_none());
            ring.turn(Some(Duration::ZERO));
            far.write_all(b"x").unwrap();
            ring.turn(None);
            assert!(matches!(readable.now_or_never(), Some(Ok(()))), "{mode:?}");
        }
    }
}
