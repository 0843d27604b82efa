- name: Put gpuleash on the GPU nodes
  hosts: gpu_nodes
  become: true
  gather_facts: false  # The role needs none.
  roles:
    - gpuleash
