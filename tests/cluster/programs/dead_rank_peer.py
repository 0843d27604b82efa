import socket
import subprocess

server = socket.create_server(("localhost", 9000))
open("listens", "w")
client, _ = server.accept()
subprocess.run(["await", "go"]), client.send(b".")
