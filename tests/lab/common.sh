# shellcheck shell=bash
# What the guest's scripts share. tests/guest.rs plays the other side.
set -Eeuo pipefail
trap 'echo "failed at line $LINENO: $BASH_COMMAND"; dmesg | tail -n 40' ERR

# Linux sends a command from the thread that submits it, and signals that thread if the target has just closed the
# socket. The command itself is repeated on another path.
trap '' PIPE

share=/run/share
declare -A device

step() { echo "== $* (${SECONDS} s)"; }

# A sleep without a process, which is slow to start in an emulator.
mkfifo /run/silence
nap() { read -rt "$1" <>/run/silence || :; }

ask() {
    # The other side removes the request as soon as it sees it.
    : >"$share/draft"
    mv "$share/draft" "$share/$1"
    until [[ -e $share/$1.done ]]; do nap 0.2; done
    rm "$share/$1.done"
}

nqn() { awk 'NR == 1 {print $1}' "$share/$1"; }
nsid() { awk 'NR == 1 {print $2}' "$share/$1"; }
connect_lines() { tail -n +2 "$share/$1"; }

# usage: attach VOLUME [OPTION...]
# Runs the very lines that `varve volume publish` printed, and waits for the block device.
attach() {
    local line
    while read -r line; do eval "$line ${*:2}"; done < <(connect_lines "$1")
    await_device "$1"
}

await_device() {
    local subsystem namespace id
    device[$1]='' id=$(nsid "$1")
    until [[ -b ${device[$1]} ]]; do
        nap 0.2
        subsystem=$(grep -lxF "$(nqn "$1")" /sys/class/nvme-subsystem/*/subsysnqn)
        for namespace in "${subsystem%/*}"/nvme*n*; do
            [[ ! -e $namespace/nsid || $(<"$namespace/nsid") != "$id" ]] || device[$1]=/dev/${namespace##*/}
        done
    done
}

# Each volume's name begins with its filesystem.
check() {
    case $1 in
        ext4*) e2fsck -fn "${device[$1]}" ;;
        xfs*) xfs_repair -n "${device[$1]}" ;;
    esac &>/run/fsck || { cat /run/fsck; false; }
}

verified_fio() {
    local report=/run/fio.$BASHPID
    fio --ioengine=libaio --direct=1 --iodepth=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0 "$@" >"$report" ||
        { cat "$report"; false; }
}

hashes() { (cd "/mnt/$1" && find . -type f -print0 | sort -z | xargs -0 md5sum); }

unmount_with_hashes() {
    hashes "$1" >"/run/$1.md5"
    umount "/mnt/$1"
}

# usage: check_afresh VOLUME [OPTION...]
# Every byte comes from the cluster again: the old controllers and the page cache are gone.
check_afresh() {
    nvme disconnect -n "$(nqn "$1")"
    attach "$@"
    check "$1"
    mount "${device[$1]}" "/mnt/$1"
    hashes "$1" | diff - "/run/$1.md5"
}

# usage: finish PATTERN    (of the errors that are expected; empty for none)
finish() {
    nvme disconnect-all
    if dmesg | grep -Ev "${1:-^$}" | grep -Ei 'I/O error|failing I/O|digest error|corrupt|call trace|EXT4-fs error'; then
        exit 1
    fi
    echo "all passed"
}
