package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_queue.h and linux/netfilter.h.
const (
	msgPacket, msgVerdict, msgConfig = 0, 1, 2

	attrPacketHeader, attrVerdictHeader, attrMark = 1, 2, 3

	configCommand, configParameters, configMaxLength, configMask, configFlags = 1, 2, 3, 4, 5

	commandBind, copyMetadata, flagUnsegmented, verdictAccept = 1, 1, 4, 1
)

// heldPackets is far more than TCP has in flight, so the queue limits no throughput.
const heldPackets = 1 << 15

type packetQueue struct {
	socket int
	number uint16
}

type heldPacket struct {
	id  uint32
	due time.Time
}

// delay lets each packet of a netfilter queue go on, in order, after as many microseconds as its mark says.
// The netem queueing discipline would do the same, but small kernels lack it.
func delay(queue string) error {
	number, err := strconv.ParseUint(queue, 10, 16)
	if err != nil {
		return err
	}
	q := packetQueue{number: uint16(number)}
	if err := q.open(); err != nil {
		return fmt.Errorf("open a packet queue, for which the kernel needs nfnetlink_queue: %w", err)
	}
	fmt.Println("ready")
	held, failed := make(chan heldPacket, heldPackets), make(chan error)
	go func() {
		for {
			if err := q.receive(held); err != nil {
				failed <- err
			}
		}
	}()
	for {
		select {
		case err := <-failed:
			return err
		case p := <-held:
			time.Sleep(time.Until(p.due))
			if err := q.send(msgVerdict, 0, nl.NewRtAttr(attrVerdictHeader, append(bigEndian(verdictAccept), bigEndian(p.id)...))); err != nil {
				return err
			}
		}
	}
}

func bigEndian(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }

func (q *packetQueue) open() (err error) {
	if q.socket, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER); err != nil {
		return err
	}
	return errors.Join(
		unix.SetsockoptInt(q.socket, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 32<<20),
		q.send(msgConfig, unix.NLM_F_ACK,
			nl.NewRtAttr(configCommand, []byte{commandBind, 0, 0, 0}),
			nl.NewRtAttr(configParameters, append(bigEndian(0), copyMetadata)),
			nl.NewRtAttr(configMaxLength, bigEndian(heldPackets)),
			nl.NewRtAttr(configMask, bigEndian(flagUnsegmented)),
			nl.NewRtAttr(configFlags, bigEndian(flagUnsegmented))),
		q.receive(nil)) // the answer; no rule sends packets here yet
}

func (q *packetQueue) send(kind, flags int, attributes ...*nl.RtAttr) error {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_QUEUE<<8|kind, flags)
	request.AddData(&nl.Nfgenmsg{ResId: nl.Swap16(q.number)})
	for _, attribute := range attributes {
		request.AddData(attribute)
	}
	return unix.Sendto(q.socket, request.Serialize(), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
}

// receive reads the next netlink messages from the kernel.
func (q *packetQueue) receive(held chan<- heldPacket) error {
	buffer := make([]byte, 4096)
	n, err := unix.Read(q.socket, buffer)
	if err != nil {
		return err
	}
	messages, err := syscall.ParseNetlinkMessage(buffer[:n])
	for _, m := range messages {
		switch m.Header.Type {
		case unix.NLMSG_ERROR:
			// The kernel drops the packets of a link that is removed.
			if code := unix.Errno(-int32(binary.NativeEndian.Uint32(m.Data))); code != 0 && code != unix.ENOENT {
				return code
			}
		case unix.NFNL_SUBSYS_QUEUE<<8 | msgPacket:
			attributes, err := nl.ParseRouteAttrAsMap(m.Data[nl.SizeofNfgenmsg:])
			if err != nil {
				return err
			}
			wait := time.Duration(binary.BigEndian.Uint32(attributes[attrMark].Value)) * time.Microsecond
			held <- heldPacket{binary.BigEndian.Uint32(attributes[attrPacketHeader].Value), time.Now().Add(wait)}
		}
	}
	return err
}
