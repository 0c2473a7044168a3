package offline

import (
	"bytes"
	"maps"
)

// A bucket is a set of items that is saved as one file. It implements kube.OfflineStore. The Store's lock guards it.
type bucket struct {
	*Store
	file  string
	items map[string][]byte
	// complete is set by the first Retain. Only a complete bucket is written to disk.
	complete bool
	// opened is false for a bucket that was loaded from disk and has not been opened in this run.
	opened bool
}

func (b *bucket) Put(name string, data []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if bytes.Equal(b.items[name], data) {
		return
	}
	if b.items[name] = data; data == nil {
		delete(b.items, name)
	}
	b.markDirty(b.file)
}

func (b *bucket) Retain(names map[string]bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	before := len(b.items)
	maps.DeleteFunc(b.items, func(name string, _ []byte) bool { return !names[name] })
	if !b.complete || len(b.items) != before {
		b.complete = true
		b.markDirty(b.file)
	}
}

func (b *bucket) Items() (map[string][]byte, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return maps.Clone(b.items), b.complete
}

func (b *bucket) Drop() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.buckets[b.file] == b {
		delete(b.buckets, b.file)
		b.markDirty(b.file)
	}
}
