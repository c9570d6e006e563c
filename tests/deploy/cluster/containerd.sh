#!/bin/bash
# Usage: containerd.sh FOLDER
# Unpacks Debian 14's containerd into FOLDER, because image volumes need containerd 2.1 or later.
# apt keeps its lists in FOLDER too, so the host's packages and sources do not change.
set -euo pipefail
mkdir -p "$1/apt/lists/partial"
cd "$1"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed --quiet 1p)
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [signed-by=$keyring] $mirror forky main" >apt/sources.list
options=(-qq -o "Dir::Etc::sourcelist=$PWD/apt/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State::lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt" -o APT::Sandbox::User=root)
apt-get "${options[@]}" update
apt-get "${options[@]}" download containerd/forky
dpkg-deb --extract containerd_*.deb .
rm -r apt containerd_*.deb
