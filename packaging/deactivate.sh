if command -v systemctl >/dev/null; then
    [ ! -d /run/systemd/system ] || systemctl stop gpuleash-health.timer gpuleash-health.service || true
    systemctl --quiet disable gpuleash-health.timer || true
fi
/usr/bin/gpuleash uninstall --prefix /usr
[ ! -d /usr/libexec/gpuleash ] ||
    echo "The command goes with the package, so the last step is instead: rm -r /usr/libexec/gpuleash"
