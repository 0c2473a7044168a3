package images

import (
	"maps"
	"sync"
	"time"
)

// uses remembers, by ID, when each image was first seen and last needed. It starts afresh with the agent.
type uses struct {
	mu     sync.Mutex
	images map[string]use
}

type use struct {
	firstSeen time.Time
	// lastUsed is zero for an image that nothing has needed.
	lastUsed time.Time
}

// note records that an image exists, and perhaps that it is needed.
func (u *uses) note(id string, needed bool, now time.Time) use {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.images == nil {
		u.images = map[string]use{}
	}
	record, known := u.images[id]
	if !known {
		record.firstSeen = now
	}
	if needed {
		record.lastUsed = now
	}
	u.images[id] = record
	return record
}

// forget drops the records of images that are gone.
func (u *uses) forget(gone func(id string, record use) bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	maps.DeleteFunc(u.images, gone)
}
