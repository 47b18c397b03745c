# Runs a compile, and keeps its messages beside the object file. ptxas tells of spills and of serialised wgmma
# only there, and compiling once more to ask would take a minute. Of what --save-temps leaves, it keeps Hopper's PTX.
for argument; do
  [ "$previous" = -o ] && object=$argument
  [ "$argument" = --save-temps ] && saving=yes
  previous=$argument
done
rm -f "$object.ptx"
if [ "$saving" ]; then
  mkdir -p "$object.temps"
  set -- "$@" --keep-dir "$object.temps"
fi
"$@" > "$object.ptxas" 2>&1
status=$?
for ptx in "$object.temps"/*.ptx; do
  grep -qs '^\.target sm_90' "$ptx" && mv "$ptx" "$object.ptx"
done
rm -rf "$object.temps"
cat "$object.ptxas"
exit $status
