"""What opens an earlier release's stored data. It works on plain values, and is called only where those are opened."""
