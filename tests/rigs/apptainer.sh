#!/usr/bin/env bash
# Apptainer, prebuilt. No server stays up.
#   apptainer.sh install
#   apptainer.sh path   prints the folder of its programs
RIG=apptainer
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$(realpath "$0")")/lib.sh"

case ${1:-} in
  install) conda_install apptainer=1.4.5 ;;
  path) echo "$TOOLS/bin" ;;
  *) usage ;;
esac
