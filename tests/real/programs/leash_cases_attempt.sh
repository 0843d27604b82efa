attempt=$(cat gpu.log | wc -l)
{ flock -xn /dev/nvidia0 echo free || echo pinned; } >>gpu.log
hold rank$attempt --works 900 --saves 4
sleep 900
