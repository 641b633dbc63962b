"""Every use of DeepSpeed's internals. All changes are made in memory."""
