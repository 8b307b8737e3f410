#!/bin/sh
# Installs Debian packages if that needs no password, and otherwise prints the command.
if [ "$(id -u)" = 0 ]; then sudo=; else sudo="sudo -n"; fi
if command -v apt-get >/dev/null && $sudo true 2>/dev/null; then
    $sudo apt-get update -qq && exec $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
fi
echo "Missing system packages. On Debian or Ubuntu, run: sudo apt-get install $*" >&2
exit 1
