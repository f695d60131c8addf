// Firecracker 1.16.1 answered each of these with 204 in the lab's contract. Change one only with such a run.
export const ACCEPTED: readonly string[] = [
  'PUT /machine-config {"vcpu_count":1,"mem_size_mib":256,"track_dirty_pages":true}',
  'PUT /boot-source {"kernel_image_path":"kernel","initrd_path":"initramfs","boot_args":"console=ttyS0 quiet panic=-1 reboot=t pci=off transparent_hugepage=never rcupdate.rcu_expedited=1 apparmor=0 VARVE_PORT=vsock"}',
  'PUT /drives/root {"drive_id":"root","path_on_host":"root","is_root_device":false,"is_read_only":false,"cache_type":"Writeback"}',
  'PUT /drives/rack {"drive_id":"rack","path_on_host":"rack","is_root_device":false,"is_read_only":false,"cache_type":"Writeback"}',
  'PUT /network-interfaces/net {"iface_id":"net","host_dev_name":"tap0","guest_mac":"06:00:00:00:00:02"}',
  'PUT /vsock {"guest_cid":3,"uds_path":"vsock.sock"}',
  'PUT /balloon {"amount_mib":0,"deflate_on_oom":false,"free_page_reporting":true}',
  'PUT /actions {"action_type":"InstanceStart"}',
  'PATCH /vm {"state":"Paused"}',
  'PATCH /vm {"state":"Resumed"}',
  'PUT /snapshot/create {"snapshot_type":"Diff","snapshot_path":"state","mem_file_path":"changes"}',
  'PUT /snapshot/load {"snapshot_path":"loaded-state","mem_backend":{"backend_type":"File","backend_path":"memory"},"track_dirty_pages":true,"resume_vm":true}',
  // It is meant to refuse this one, and did so only after its reset.
  'PUT /snapshot/create {"snapshot_type":"Diff","snapshot_path":"state","mem_file_path":"/"}',
  'PATCH /drives/root {"drive_id":"root","rate_limiter":{"bandwidth":{"size":0,"refill_time":1000},"ops":{"size":0,"refill_time":1000}}}',
  'PATCH /drives/rack {"drive_id":"rack","rate_limiter":{"bandwidth":{"size":0,"refill_time":1000},"ops":{"size":0,"refill_time":1000}}}',
  'PATCH /drives/root {"drive_id":"root","rate_limiter":{"bandwidth":{"size":1048576,"refill_time":1000},"ops":{"size":10,"refill_time":1000}}}',
  'PATCH /drives/rack {"drive_id":"rack","rate_limiter":{"bandwidth":{"size":1048576,"refill_time":1000},"ops":{"size":10,"refill_time":1000}}}',
];
