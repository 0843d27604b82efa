#!/bin/bash
read -r command server client
case $command in
    get_server_list) echo 4242 ;;
    get_client_list) cat /tmp/clients ;;
    terminate_client)
        [ ! -e /tmp/hangs ] || exec sleep 900
        echo "$CUDA_MPS_PIPE_DIRECTORY $server $client $(cat $(cat /tmp/home)/leak.signals 2>/dev/null)" >>/tmp/asked
        echo 0 ;;
esac
