#!/usr/bin/env bash
# llama.cpp for CPUs, prebuilt. No server stays up.
#   llama_cpp.sh install
#   llama_cpp.sh env   prints the variable by which weightline finds it, for `eval`
RIG=llama_cpp
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$(realpath "$0")")/lib.sh"

case ${1:-} in
  install) conda_install 'llama.cpp=8646=cpu*' ;; # Build 9222 lacks the converter.
  env) printf 'export WEIGHTLINE_LLAMA_CPP=%q\n' "$TOOLS" ;;
  *) usage ;;
esac
