package nfnl

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const (
	// maxElementBytes keeps a list of elements within an attribute's 16-bit length.
	maxElementBytes = 60 << 10
	// Every nf_tables message has the table as attribute 1, and most have the object's name as attribute 2.
	tableAttribute, nameAttribute = 1, 2
)

// A Transaction is a list of changes to one table. The kernel makes all or none.
type Transaction struct {
	Table    Table
	messages [][]byte
	// descriptions says what each message does, for errors.
	descriptions []string
	err          error
}

// Empty reports whether there is nothing to commit.
func (t *Transaction) Empty() bool { return len(t.messages) == 0 }

func (t *Transaction) add(description string, kind, flags uint16, attributes Attributes) {
	t.descriptions = append(t.descriptions, description)
	attributes = append(Attributes{}.Text(tableAttribute, t.Table.Name), attributes...)
	t.messages = append(t.messages, appendMessage(nil, unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, len(t.descriptions), t.Table.Family, attributes))
}

// AddTable creates the table if it does not exist, and clears its dormant flag.
func (t *Transaction) AddTable() {
	t.add("add the table", unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, Attributes{}.Number(unix.NFTA_TABLE_FLAGS, 0))
}

// DeleteTable removes the table with all that it holds.
func (t *Transaction) DeleteTable() { t.add("delete the table", unix.NFT_MSG_DELTABLE, 0, nil) }

// FlushTable removes the rules of all chains.
func (t *Transaction) FlushTable() { t.add("flush the table", unix.NFT_MSG_DELRULE, 0, nil) }

// AddChain creates a chain if it does not exist, and appends its rules.
func (t *Transaction) AddChain(c Chain) {
	attributes := Attributes{}.Text(unix.NFTA_CHAIN_NAME, c.Name)
	if c.Type != "" {
		const accept = 1
		hook := Attributes{}.Number(unix.NFTA_HOOK_HOOKNUM, c.Hook).Number(unix.NFTA_HOOK_PRIORITY, uint32(c.Priority))
		attributes = attributes.Nested(unix.NFTA_CHAIN_HOOK, hook).Text(unix.NFTA_CHAIN_TYPE, c.Type).Number(unix.NFTA_CHAIN_POLICY, accept)
	}
	t.add("add chain "+c.Name, unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, attributes)
	for _, rule := range c.Rules {
		var list Attributes
		for _, expression := range rule {
			encoded, err := expr.Marshal(t.Table.Family, expression)
			t.err = errors.Join(t.err, err)
			list = list.Nested(unix.NFTA_LIST_ELEM, encoded)
		}
		t.add("add a rule to chain "+c.Name, unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND,
			Attributes{}.Text(unix.NFTA_RULE_CHAIN, c.Name).Nested(unix.NFTA_RULE_EXPRESSIONS, list))
	}
}

// DeleteRule removes one rule.
func (t *Transaction) DeleteRule(chain string, handle uint64) {
	t.add("delete a rule from chain "+chain, unix.NFT_MSG_DELRULE, 0,
		Attributes{}.Text(unix.NFTA_RULE_CHAIN, chain).Bytes(unix.NFTA_RULE_HANDLE, binary.BigEndian.AppendUint64(nil, handle)))
}

// DeleteChains removes chains, which may jump to each other.
func (t *Transaction) DeleteChains(names []string) {
	for _, name := range names {
		t.add("flush chain "+name, unix.NFT_MSG_DELRULE, 0, Attributes{}.Text(unix.NFTA_RULE_CHAIN, name))
	}
	for _, name := range names {
		t.add("delete chain "+name, unix.NFT_MSG_DELCHAIN, 0, Attributes{}.Text(unix.NFTA_CHAIN_NAME, name))
	}
}

// AddSet creates a set if it does not exist.
func (t *Transaction) AddSet(s Set) {
	datatype, size := concatenate(s.Key)
	attributes := Attributes{}.Text(nameAttribute, s.Name).Number(unix.NFTA_SET_ID, uint32(len(t.descriptions))).
		Number(unix.NFTA_SET_KEY_TYPE, datatype).Number(unix.NFTA_SET_KEY_LEN, size)
	switch {
	case s.Verdicts:
		attributes = attributes.Number(unix.NFTA_SET_FLAGS, unix.NFT_SET_MAP).Number(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT)
	case s.Value != nil:
		datatype, size = concatenate(s.Value)
		attributes = attributes.Number(unix.NFTA_SET_FLAGS, unix.NFT_SET_MAP).Number(unix.NFTA_SET_DATA_TYPE, datatype).
			Number(unix.NFTA_SET_DATA_LEN, size).Bytes(unix.NFTA_SET_USERDATA, s.userData())
	case s.Dynamic:
		// A size given here would have the kernel allocate for all of it at once.
		// Without one, it sets a limit of 65,535 when a rule first uses the set.
		attributes = attributes.Number(unix.NFTA_SET_FLAGS, unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL)
	case s.Intervals:
		attributes = attributes.Number(unix.NFTA_SET_FLAGS, unix.NFT_SET_INTERVAL)
	}
	t.add("add set "+s.Name, unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, attributes)
}

// FlushSet removes a set's elements.
func (t *Transaction) FlushSet(name string) {
	t.add("flush set "+name, unix.NFT_MSG_DELSETELEM, 0, Attributes{}.Text(nameAttribute, name))
}

// DeleteSet removes a set that no rule uses.
func (t *Transaction) DeleteSet(name string) {
	t.add("delete set "+name, unix.NFT_MSG_DELSET, 0, Attributes{}.Text(nameAttribute, name))
}

// Elements are encoded elements by set, in lists that each fit a message.
type Elements map[string][]Attributes

// Add includes an element.
func (l Elements) Add(e Element) {
	value := func(bytes string) Attributes { return Attributes{}.Bytes(unix.NFTA_DATA_VALUE, []byte(bytes)) }
	encoded := make(Attributes, 0, 128).Nested(unix.NFTA_SET_ELEM_KEY, value(e.Key))
	if e.Chain != "" {
		code := int32(unix.NFT_GOTO)
		if e.Jumps {
			code = unix.NFT_JUMP
		}
		verdict := Attributes{}.Number(unix.NFTA_VERDICT_CODE, uint32(code)).Text(unix.NFTA_VERDICT_CHAIN, e.Chain)
		encoded = encoded.Nested(unix.NFTA_SET_ELEM_DATA, Attributes{}.Nested(unix.NFTA_DATA_VERDICT, verdict))
	} else if e.Value != "" {
		encoded = encoded.Nested(unix.NFTA_SET_ELEM_DATA, value(e.Value))
	}
	if e.EndsInterval {
		encoded = encoded.Number(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)
	}
	if e.Comment != "" {
		encoded = encoded.Bytes(unix.NFTA_SET_ELEM_USERDATA, appendUserData(nil, 0, append([]byte(e.Comment), 0)))
	}
	lists := l[e.Set]
	if len(lists) == 0 || len(lists[len(lists)-1]) > maxElementBytes {
		lists = append(lists, nil)
		l[e.Set] = lists
	}
	lists[len(lists)-1] = lists[len(lists)-1].Nested(unix.NFTA_LIST_ELEM, encoded)
}

// AddElements adds elements to their sets, and empties the collection.
func (t *Transaction) AddElements(elements Elements) {
	t.elements("add to set ", unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, elements)
}

// DeleteElements removes elements from their sets, and empties the collection.
func (t *Transaction) DeleteElements(elements Elements) {
	t.elements("delete from set ", unix.NFT_MSG_DELSETELEM, 0, elements)
}

func (t *Transaction) elements(description string, kind, flags uint16, elements Elements) {
	for set, lists := range elements {
		for i, list := range lists {
			t.add(description+set, kind, flags, Attributes{}.Text(nameAttribute, set).Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list))
			lists[i] = nil
		}
	}
	clear(elements)
}

const headerSize = unix.NLMSG_HDRLEN + 4 // with struct nfgenmsg

func appendMessage(m []byte, kind, flags uint16, sequence int, family uint8, attributes Attributes) []byte {
	size := headerSize + len(attributes)
	m = binary.NativeEndian.AppendUint32(slices.Grow(m, size), uint32(size))
	m = binary.NativeEndian.AppendUint16(m, kind)
	m = binary.NativeEndian.AppendUint16(m, flags|unix.NLM_F_REQUEST)
	m = binary.NativeEndian.AppendUint32(m, uint32(sequence))
	m = append(m, 0, 0, 0, 0, family, 0, 0, unix.NFNL_SUBSYS_NFTABLES) // port ID, then nfgenmsg, whose res_id names a batch's subsystem
	return append(m, attributes...)
}
