//! The tracker's records, on disks and in an etcd that misbehave.
