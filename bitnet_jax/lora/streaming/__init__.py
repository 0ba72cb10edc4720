"""Where a frozen base's layers come from: the device, host memory or a store on disk."""
