// Chatter is the program in the pods of the tests of network policies. From its first instruction on, it sends its
// name to each address that it is given, over UDP and TCP, and it prints each message that it receives.
//
//	chatter NAME ADDRESS…
//
// It listens on port 8080, and its datagrams also come from there, so that pods which get the same address in turn
// meet each other's conntrack entries.
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"
)

const port = 8080

func main() {
	if len(os.Args) < 2 {
		log.Fatal("usage: chatter NAME ADDRESS…")
	}
	name := []byte(os.Args[1])
	datagrams, err := net.ListenUDP("udp", &net.UDPAddr{Port: port})
	if err != nil {
		log.Fatal(err)
	}
	for _, address := range os.Args[2:] {
		go send(datagrams, netip.MustParseAddrPort(address), name)
	}
	var heard sync.Map
	report := func(message []byte) {
		if _, repeated := heard.LoadOrStore(string(message), true); !repeated {
			fmt.Printf("heard %s\n", message)
		}
	}
	go func() {
		for buffer := make([]byte, 256); ; {
			if n, err := datagrams.Read(buffer); err == nil {
				report(buffer[:n])
			}
		}
	}()
	listener, err := net.Listen("tcp", fmt.Sprint(":", port))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening")
	for {
		conn, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			message, _ := io.ReadAll(conn) // even an empty connection is reported
			report(append(message, " over TCP"...))
			_ = conn.Close()
		}()
	}
}

// send ignores errors, since it is for the receiver to say what has arrived.
func send(datagrams *net.UDPConn, to netip.AddrPort, name []byte) {
	for ; ; time.Sleep(300 * time.Millisecond) {
		_, _ = datagrams.WriteToUDPAddrPort(name, to)
		if conn, err := net.DialTimeout("tcp", to.String(), 300*time.Millisecond); err == nil {
			_, _ = conn.Write(name)
			_ = conn.Close()
		}
	}
}
