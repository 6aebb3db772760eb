use std::thread;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

use crate::{Reactor, ReactorError};

/// Makes `syscall` fail on the calling thread alone, as a container's seccomp profile does.
fn forbid(syscall: libc::c_long, errno: i32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, syscall.try_into().unwrap()),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: `program` and the four steps that it points to outlive the call, which copies them.
    let outcome = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(outcome, 0);
}

#[test]
fn a_seccomp_profile_that_forbids_io_uring_is_explained_in_one_line() {
    for syscall in [libc::SYS_io_uring_setup, libc::SYS_io_uring_register, libc::SYS_io_uring_enter] {
        for errno in [libc::EPERM, libc::ENOSYS] {
            let attempt = thread::spawn(move || {
                forbid(syscall, errno);
                Reactor::new().err()
            });
            let error = attempt.join().unwrap().expect("the reactor started");
            assert!(matches!(error, ReactorError::Forbidden(_)), "{error}");
            let text = error.to_string();
            assert!(["Docker", "Kubernetes", "kernel.io_uring_disabled"].iter().all(|hint| text.contains(hint)));
            assert_eq!(text.lines().count(), 1);
        }
    }
}
