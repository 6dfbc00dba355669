//! S3 as sites really have it: regions, profiles, narrow rights and odd keys.
