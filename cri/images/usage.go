package images

import (
	"maps"
	"sync"
	"time"
)

// A usageTracker holds, by image ID, when each image was first seen and last used. It is not checkpointed.
type usageTracker struct {
	mu     sync.Mutex
	images map[string]imageUsage
}

type imageUsage struct {
	firstSeen time.Time
	// lastUsed is zero for an image that has not been used.
	lastUsed time.Time
}

// observe records that an image exists and, if inUse, that it is used now.
func (u *usageTracker) observe(id string, inUse bool, now time.Time) imageUsage {
	u.mu.Lock()
	defer u.mu.Unlock()
	record, known := u.images[id]
	if !known {
		record.firstSeen = now
	}
	if inUse {
		record.lastUsed = now
	}
	u.images[id] = record
	return record
}

// forget drops the records of images that are gone.
func (u *usageTracker) forget(gone func(id string, record imageUsage) bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	maps.DeleteFunc(u.images, gone)
}
