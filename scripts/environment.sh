# Sourced by the scripts that install packages: makes .venv, finds Java, and activates both.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
  echo "Error: $*" >&2
  exit 1
}

# Runs a command as root, if that takes no password or there is a terminal to ask for one on.
as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif command -v sudo >/dev/null && { [ -t 0 ] || sudo -n true 2>/dev/null; }; then
    sudo "$@"
  else
    return 1
  fi
}

# use_java [NEWEST]: exports JAVA_HOME if it finds Java 17 or newer, up to NEWEST.
use_java() {
  local java settings major
  for java in "${JAVA_HOME:-/none}/bin/java" java /usr/lib/jvm/*/bin/java \
    {/opt/homebrew,/usr/local}/opt/openjdk{@17,@21,}/bin/java; do
    settings=$("$java" -XshowSettings:properties -version 2>&1) || continue
    major=$(sed -n 's/^ *java.specification.version = \([0-9]*\).*/\1/p' <<<"$settings")
    if [ "${major:-0}" -ge 17 ] && [ "$major" -le "${1:-$major}" ]; then
      JAVA_HOME=$(sed -n 's/^ *java.home = //p' <<<"$settings")
      export JAVA_HOME
      return
    fi
  done
  return 1
}

install_java() {
  echo "Spark needs Java 17 or newer. Installing it." >&2
  if command -v apt-get >/dev/null; then
    as_root apt-get update -qq &&
      { as_root apt-get install -y -qq openjdk-17-jre-headless ||
        as_root apt-get install -y -qq default-jre-headless; }
  elif command -v dnf >/dev/null; then
    as_root dnf install -y -q java-21-openjdk-headless
  elif command -v brew >/dev/null; then
    brew install openjdk@17
  fi
}

make_venv() {
  local python
  for python in ${PYTHON:+"$PYTHON"} python3 python3.{11,12,13,14}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$python" -m venv --clear "$root/.venv" ||
        fail "$python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
      return
    fi
  done
  fail "the pinned packages need Python 3.11 or newer. Install it, or name one in PYTHON."
}

require_java() {
  use_java || { install_java && use_java; } ||
    fail "Spark needs Java 17 or newer. Install it (sudo apt-get install default-jre-headless," \
      "or brew install openjdk@17), and set JAVA_HOME if it is not on the PATH."
}

# use_environment DIR: makes that virtual environment the Python of this shell and of Spark.
use_environment() {
  export PATH="$1/bin:$PATH" PYSPARK_PYTHON="$1/bin/python"
  # A Spark from elsewhere would not match the environment's pyspark.
  unset SPARK_HOME PYSPARK_DRIVER_PYTHON
}

# prepare FILE: installs the pins in requirements/FILE and sparkdl, unless that has been done.
prepare() {
  require_java
  "$root/.venv/bin/python" -c 'import pip' 2>/dev/null || make_venv
  use_environment "$root/.venv"
  local stamp="$root/.venv/installed-$1" wanted
  wanted="$root $(cat "$root"/requirements/*.txt "$root/pyproject.toml" | cksum)"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing packages into .venv. The first time takes a few minutes." >&2
    # In the default editable mode, a clone named sparkdl hides the package from its parent folder.
    python -m pip install --quiet --disable-pip-version-check \
      --requirement "$root/requirements/$1" --editable "$root" \
      --config-settings editable_mode=compat >"$stamp.log" 2>&1 ||
      { tail -n 20 "$stamp.log" >&2; fail "pip could not install the packages. See $stamp.log."; }
    echo "$wanted" >"$stamp"
  fi
}
