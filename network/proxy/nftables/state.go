package nftables

import (
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// A tableState records what the table holds, and turns changes into transactions.
// It keeps the frontends, whose slices it shares with the model, and derives
// their elements again when it needs them.
type tableState struct {
	layout    layout
	frontends map[service.Address]*service.Frontend
	chains    map[string]refCount
	sets      map[string]refCount
	common    map[elementID]int // how many frontends need each common element
}

// A refCount counts the frontends that need a chain or a set. size is its number of rules or elements.
type refCount struct{ refs, size int }

type elementID struct{ set, key string }

// newTableState adds the table's fixed sets and chains to a transaction.
func newTableState(l layout, tx *nfnl.Transaction) *tableState {
	state := &tableState{
		layout: l, frontends: map[service.Address]*service.Frontend{},
		chains: map[string]refCount{}, sets: map[string]refCount{}, common: map[elementID]int{},
	}
	sets, chains := l.base()
	for _, set := range sets {
		tx.AddSet(set)
		state.sets[set.Name] = refCount{refs: 1}
	}
	for _, c := range chains {
		tx.AddChain(c)
		state.chains[c.Name] = refCount{refs: 1, size: len(c.Rules)}
	}
	return state
}

// An edit builds one transaction. It adds elements after the rules that use their
// maps, because the kernel validates every element of a map for each new rule.
type edit struct {
	*tableState
	tx             *nfnl.Transaction
	added, deleted nfnl.Elements
	// released are the old objects of changed frontends. They are released last, since another frontend may need them.
	released []objects
}

// apply records a change, and writes it to the transaction.
func (t *tableState) apply(tx *nfnl.Transaction, changed []service.Frontend, removed []service.Address) {
	e := edit{tableState: t, tx: tx, added: nfnl.Elements{}, deleted: nfnl.Elements{}}
	for _, address := range removed {
		e.replace(e.removeFrontend(address), objects{})
	}
	for _, f := range changed {
		e.replace(e.removeFrontend(f.Address), t.layout.objectsFor(f))
		t.frontends[f.Address] = &f
	}
	chains, sets := e.releaseUnused()
	tx.DeleteElements(e.deleted)
	tx.AddElements(e.added)
	tx.DeleteChains(chains)
	for _, name := range sets {
		tx.DeleteSet(name)
	}
}

func (e *edit) removeFrontend(address service.Address) objects {
	f := e.frontends[address]
	if f == nil {
		return objects{}
	}
	delete(e.frontends, address)
	old := e.layout.objectsFor(*f)
	e.released = append(e.released, old)
	return old
}

func (e *edit) replace(old, next objects) {
	for _, set := range next.sets {
		if adjust(e.sets, set.Name, 1, 0) == 1 {
			if e.tx.AddSet(set.Set); set.elements != nil {
				for _, element := range set.elements() {
					e.add(element)
				}
			}
		}
	}
	for _, c := range next.chains {
		if adjust(e.chains, c.name, 1, 0) == 1 {
			rules := c.rules()
			e.tx.AddChain(nfnl.Chain{Name: c.name, Rules: rules})
			adjust(e.chains, c.name, 0, len(rules))
		}
	}
	for _, element := range next.common {
		id := elementID{element.Set, element.Key}
		if e.common[id]++; e.common[id] == 1 {
			e.add(element)
		}
	}
	stale := make(map[nfnl.Element]bool, len(old.own))
	for _, element := range old.own {
		stale[element] = true
	}
	for _, element := range next.own {
		if stale[element] {
			delete(stale, element)
		} else {
			e.add(element)
		}
	}
	for element := range stale {
		e.delete(element)
	}
}

func (e *edit) add(element nfnl.Element) {
	e.added.Add(element)
	adjust(e.sets, element.Set, 0, 1)
}

func (e *edit) delete(element nfnl.Element) {
	e.deleted.Add(nfnl.Element{Set: element.Set, Key: element.Key})
	adjust(e.sets, element.Set, 0, -1)
}

// releaseUnused drops the references in e.released, and returns the chains and sets that no frontend needs any more.
func (e *edit) releaseUnused() (chains, sets []string) {
	for _, old := range e.released {
		for _, element := range old.common {
			id := elementID{element.Set, element.Key}
			if e.common[id]--; e.common[id] == 0 {
				delete(e.common, id)
				e.delete(element)
			}
		}
		for _, c := range old.chains {
			if adjust(e.chains, c.name, -1, 0) == 0 {
				chains = append(chains, c.name)
			}
		}
		for _, set := range old.sets {
			if adjust(e.sets, set.Name, -1, 0) == 0 {
				sets = append(sets, set.Name)
				delete(e.deleted, set.Name)
			}
		}
	}
	return chains, sets
}

// adjust changes a refCount, deletes it if no reference is left, and returns the number of references.
func adjust(counts map[string]refCount, name string, refs, size int) int {
	c := counts[name]
	if c.refs, c.size = c.refs+refs, c.size+size; c.refs == 0 {
		delete(counts, name)
	} else {
		counts[name] = c
	}
	return c.refs
}
