"""The Core AI back end, for iOS 27 and macOS 27. It needs the extra `coreai`."""
