# shellcheck shell=bash
# Packages from a part of Debian that this machine's own sources need not list.

# usage: with_sources COMPONENTS SUITE...    (in a subshell)
# Sets `options`, with which apt sees that part of Debian alone. The machine's own sources stay as they are.
with_sources() {
    local suite archive
    index=$(mktemp -d)
    trap 'rm -rf "$index"' EXIT
    mkdir -p "$index/lists/partial" "$index/none"
    for suite in "${@:2}"; do
        if [[ $suite == *-security ]]; then archive=debian-security; else archive=debian; fi
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/$archive $suite $1"
    done >"$index/only.list"
    options=(-o "Dir::Etc::SourceList=$index/only.list" -o "Dir::Etc::SourceParts=$index/none"
        -o "Dir::State::Lists=$index/lists" -o "Dir::Cache=$index" -o APT::Sandbox::User=root)
    apt-get -q "${options[@]}" update >&2
}
