package nftables

import (
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// A ledger records what the table holds, and turns changes into transactions.
// It keeps the frontends, whose lists it shares with the model, and derives
// their elements again when it needs them.
type ledger struct {
	layout    layout
	frontends map[service.Address]*service.Frontend
	chains    map[string]usage
	sets      map[string]usage
	common    map[member]int
}

// A usage counts the frontends that need a chain or a set, and its rules or elements.
type usage struct{ users, size int }

type member struct{ set, key string }

// newLedger writes the table without frontends.
func newLedger(l layout, tx *nfnl.Transaction) *ledger {
	book := &ledger{
		layout: l, frontends: map[service.Address]*service.Frontend{},
		chains: map[string]usage{}, sets: map[string]usage{}, common: map[member]int{},
	}
	sets, chains := l.base()
	for _, set := range sets {
		tx.AddSet(set)
		book.sets[set.Name] = usage{users: 1}
	}
	for _, c := range chains {
		tx.AddChain(c)
		book.chains[c.Name] = usage{users: 1, size: len(c.Rules)}
	}
	return book
}

// An edit is a transaction in the making. Elements are added after the rules that
// use their maps, which spares the kernel from checking each one again.
type edit struct {
	*ledger
	tx             *nfnl.Transaction
	added, deleted nfnl.Elements
	// released are given up last, since another frontend may come to need them.
	released []share
}

// apply records a change, and writes it to the transaction.
func (l *ledger) apply(tx *nfnl.Transaction, changed []service.Frontend, removed []service.Address) {
	e := edit{ledger: l, tx: tx, added: nfnl.Elements{}, deleted: nfnl.Elements{}}
	for _, address := range removed {
		e.exchange(e.take(address), share{})
	}
	for _, f := range changed {
		e.exchange(e.take(f.Address), l.layout.shareOf(f))
		l.frontends[f.Address] = &f
	}
	chains, sets := e.release()
	tx.DeleteElements(e.deleted)
	tx.AddElements(e.added)
	tx.DeleteChains(chains)
	for _, name := range sets {
		tx.DeleteSet(name)
	}
}

func (e *edit) take(address service.Address) share {
	f := e.frontends[address]
	if f == nil {
		return share{}
	}
	delete(e.frontends, address)
	s := e.layout.shareOf(*f)
	e.released = append(e.released, s)
	return s
}

func (e *edit) exchange(old, next share) {
	for _, set := range next.sets {
		if count(e.sets, set.Name, 1, 0) == 1 {
			if e.tx.AddSet(set.Set); set.elements != nil {
				for _, element := range set.elements() {
					e.add(element)
				}
			}
		}
	}
	for _, c := range next.chains {
		if count(e.chains, c.name, 1, 0) == 1 {
			rules := c.rules()
			e.tx.AddChain(nfnl.Chain{Name: c.name, Rules: rules})
			count(e.chains, c.name, 0, len(rules))
		}
	}
	for _, element := range next.common {
		m := member{element.Set, element.Key}
		if e.common[m]++; e.common[m] == 1 {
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
	count(e.sets, element.Set, 0, 1)
}

func (e *edit) delete(element nfnl.Element) {
	e.deleted.Add(nfnl.Element{Set: element.Set, Key: element.Key})
	count(e.sets, element.Set, 0, -1)
}

// release returns the chains and sets that no frontend needs any more.
func (e *edit) release() (chains, sets []string) {
	for _, s := range e.released {
		for _, element := range s.common {
			m := member{element.Set, element.Key}
			if e.common[m]--; e.common[m] == 0 {
				delete(e.common, m)
				e.delete(element)
			}
		}
		for _, c := range s.chains {
			if count(e.chains, c.name, -1, 0) == 0 {
				chains = append(chains, c.name)
			}
		}
		for _, set := range s.sets {
			if count(e.sets, set.Name, -1, 0) == 0 {
				sets = append(sets, set.Name)
				delete(e.deleted, set.Name)
			}
		}
	}
	return chains, sets
}

// count adjusts a usage, forgets it if it has no users, and returns their number.
func count(usages map[string]usage, name string, users, size int) int {
	u := usages[name]
	if u.users, u.size = u.users+users, u.size+size; u.users == 0 {
		delete(usages, name)
	} else {
		usages[name] = u
	}
	return u.users
}
