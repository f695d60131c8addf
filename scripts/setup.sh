#!/usr/bin/env bash
# Installs whatever a checkout lacks, and nothing else. With --tests, also what the tests and benchmarks need.
set -euo pipefail
cd "$(dirname "$0")/.."

NODE_MAJOR=24
NODE_OLDEST=24.12
LIBURING_OLDEST=2.3
PACKAGES=(
  gcc make libc6-dev liburing-dev libzstd-dev liblz4-dev libext2fs-dev
  qemu-system-x86 mmdebstrap debian-archive-keyring kmod zstd xz-utils e2fsprogs ca-certificates curl
  nftables iproute2 iptables
)
TEST_PACKAGES=(
  busybox-static fio bindfs util-linux tmux python3 python3-venv
  docker-registry umoci skopeo buildah apache2-utils attr libcap2-bin openssl libfaketime zsh fish
  git systemd tini
)
TOOLS=(rclone=rclone)
TEST_TOOLS=(
  minio=minio-server etcd=etcd kube-apiserver=kubernetes-server kubectl=kubernetes-client helm=kubernetes-helm
)

say() { printf 'setup: %s\n' "$*" >&2; }
fail() { say "$*"; exit 1; }

# Shows a long step's output only if it fails, and a dot every two seconds until then.
quietly() {
  local log=.varve/setup-$BASHPID.log pid ticks=0
  "$@" >"$log" 2>&1 </dev/null &
  pid=$!
  while kill -0 "$pid" 2>/dev/null; do
    sleep 0.1
    if ((++ticks % 20 == 0)); then printf . >&2; fi
  done
  if ((ticks >= 20)); then echo >&2; fi
  wait "$pid" || { tail -n 40 "$log" >&2; fail "'$*' failed. Its whole output is in $log."; }
  rm "$log"
}

# Steps that mostly download run beside those that mostly compute.
background=()
meanwhile() {
  "$@" &
  background+=($!)
}
join_background() {
  local pid status=0
  for pid in "${background[@]}"; do wait "$pid" || status=1; done
  background=()
  return $status
}
# An install is never cut short by another step's failure.
trap 'join_background || true' EXIT

missing_packages() {
  local package
  for package in "$@"; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || echo "$package"
  done
}

lacks_promtool() { ! command -v promtool >/dev/null && [[ ! -x .varve/bin/promtool ]]; }
# Older releases have it in QEMU's own package.
lacks_virtiofsd() { [[ ! -x /usr/lib/qemu/virtiofsd && $(missing_packages virtiofsd) ]]; }

prepare_apt() {
  ((EUID == 0)) || sudo true || fail "installing packages needs root. Run this again as root, or install sudo."
  say "updating apt's package lists"
  # One broken third-party source fails the update, yet the install may well succeed.
  (quietly "${apt[@]}" update) || say "going on with the package lists that apt has"
}

install_packages() {
  local missing
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]})) || return 0
  say "installing with apt: ${missing[*]}"
  quietly "${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
  # The package starts a registry on every interface. The tests start their own, on loopback.
  if [[ " ${missing[*]} " == *" docker-registry "* && -d /run/systemd/system ]]; then
    quietly "${elevate[@]}" systemctl disable --now docker-registry
  fi
}

# Its package would start a Prometheus on every interface, so the one program is unpacked.
unpack_promtool() {
  local folder=.varve/promtool
  say "unpacking promtool from Debian's prometheus into .varve/bin"
  rm -rf "$folder" && mkdir "$folder"
  quietly env --chdir="$folder" apt-get download prometheus
  dpkg-deb --fsys-tarfile "$folder"/*.deb | tar -x -C "$folder" ./usr/bin/promtool
  mv "$folder/usr/bin/promtool" .varve/bin/
  rm -r "$folder"
}

install_test_packages() {
  install_packages "${TEST_PACKAGES[@]}"
  if lacks_virtiofsd; then install_packages virtiofsd; fi
  if lacks_promtool; then unpack_promtool; fi
}

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

conda_install() {
  local prefix=$1
  shift
  say "installing $* from conda-forge into $prefix"
  rm -rf "$prefix"
  quietly "$(conda_client)" create --yes --quiet --prefix "$PWD/$prefix" --override-channels --channel conda-forge "$@"
}

is_new_enough() {
  local version
  version=$("$1" --version 2>/dev/null) && dpkg --compare-versions "${version#v}" ge "$NODE_OLDEST"
}

download_node() {
  local base="https://nodejs.org/dist/latest-v$NODE_MAJOR.x" line
  say "installing Node $NODE_MAJOR from its official release into .varve/node"
  line=$(curl -fsSL "$base/SHASUMS256.txt" | grep 'linux-x64\.tar\.xz$') ||
    fail "cannot reach Node's releases. Install Node $NODE_MAJOR or micromamba, and run this again."
  quietly curl -fsSL -o .varve/node.tar.xz "$base/${line##* }"
  echo "${line%% *}  .varve/node.tar.xz" | sha256sum --check --quiet || fail "Node's download is damaged. Run this again."
  rm -rf .varve/node && mkdir .varve/node
  tar -xf .varve/node.tar.xz -C .varve/node --strip-components=1 --no-same-owner
  rm .varve/node.tar.xz
}

install_node() {
  is_new_enough .varve/bin/node && return
  local name
  if is_new_enough node && command -v npm npx >/dev/null; then
    for name in npm npx node; do ln -sfn "$(readlink -f "$(command -v "$name")")" ".varve/bin/$name"; done
    return
  fi
  if conda_client >/dev/null; then conda_install .varve/node "nodejs=$NODE_MAJOR"; else download_node; fi
  for name in npm npx node; do ln -sfn "../node/bin/$name" ".varve/bin/$name"; done
}

install_dependencies() {
  local stamp=node_modules/.varve-lock wanted
  wanted=$(sha256sum <package-lock.json)
  [[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]] && return
  say "installing npm dependencies"
  # The addons' own install scripts would only repeat the next step.
  quietly env PATH="$PWD/.varve/bin:$PATH" npm ci --include=dev --ignore-scripts --no-audit --no-fund
  echo "$wanted" >"$stamp"
}

# Each is PROGRAM=PACKAGE. Debian 12 has no MinIO, and its rclone cannot serve NFS.
install_tools() {
  local tool missing=()
  for tool in "$@"; do [[ -x .varve/tools/bin/${tool%=*} ]] || missing+=("${tool%=*}"); done
  ((${#missing[@]})) || return 0
  if conda_client >/dev/null; then
    conda_install .varve/tools "${@#*=}"
  else
    say "${missing[*]} would come from conda-forge. Shared workspaces need rclone, and tests the others. Install micromamba for them."
  fi
}

case "${1-}" in
  "") tests=false ;;
  --tests) tests=true TOOLS+=("${TEST_TOOLS[@]}") ;;
  *) fail "unknown option $1. The only one is --tests." ;;
esac
[[ $(uname -sm) == "Linux x86_64" ]] && command -v apt-get >/dev/null ||
  fail "Varve needs Debian or Ubuntu on x86-64, and this is $(uname -sm)."

elevate=()
if ((EUID)); then elevate=(sudo); fi
apt=("${elevate[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300)

mkdir -p .varve/bin
if [[ $(missing_packages "${PACKAGES[@]}") ]] ||
  { $tests && { [[ $(missing_packages "${TEST_PACKAGES[@]}") ]] || lacks_promtool || lacks_virtiofsd; }; }; then
  prepare_apt
fi
install_packages "${PACKAGES[@]}"
dpkg --compare-versions "$(dpkg-query --show --showformat='${Version}' liburing-dev)" ge "$LIBURING_OLDEST" ||
  fail "this system's liburing is older than $LIBURING_OLDEST. Varve needs Debian 12, Ubuntu 24.04 or later."
if $tests; then meanwhile install_test_packages; fi
install_node
meanwhile install_tools "${TOOLS[@]}"
install_dependencies
say "compiling the addons and the guest agent"
quietly scripts/with-node npm run compile --workspaces --if-present
scripts/as-root node scripts/prepare-guest.ts "$@"
join_background
if $tests; then quietly scripts/with-node node test/support/python.ts; fi
say "ready"
