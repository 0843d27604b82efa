- name: Put gpuleash on the GPU nodes
  hosts: gpu_nodes
  become: true
  roles:
    - gpuleash
