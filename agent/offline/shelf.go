package offline

import (
	"bytes"
	"maps"
)

// A shelf implements kube.OfflineStore. The store's lock guards it.
type shelf struct {
	*Store
	file  string
	items map[string][]byte
	// complete is false until the items are all there. Only then are they written.
	complete bool
	claimed  bool
}

func (s *shelf) Put(name string, data []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if bytes.Equal(s.items[name], data) {
		return
	}
	if s.items[name] = data; data == nil {
		delete(s.items, name)
	}
	s.touch(s.file)
}

func (s *shelf) Retain(names map[string]bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := len(s.items)
	maps.DeleteFunc(s.items, func(name string, _ []byte) bool { return !names[name] })
	if !s.complete || len(s.items) != before {
		s.complete = true
		s.touch(s.file)
	}
}

func (s *shelf) Items() (map[string][]byte, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.items), s.complete
}

func (s *shelf) Drop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shelves[s.file] == s {
		delete(s.shelves, s.file)
		s.touch(s.file)
	}
}
