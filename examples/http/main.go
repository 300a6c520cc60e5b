// Command http runs an ordinary net/http server and client over package sdp.
//
//	http                                           both ends, over each transport in turn
//	http -listen :8080                             the server alone
//	http -get 'http://HOST:8080/bytes?n=1000000'   the client alone
//
// SDP_TRANSPORTS and SDP_DEVICE limit the choice, as they do for any program.
// The example in ../hello is the least that a program of your own needs.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
)

func main() {
	listen := flag.String("listen", "", "run the server alone, on this `address`")
	get := flag.String("get", "", "run the client alone, and fetch this `URL`")
	flag.Parse()

	var err error
	switch {
	case flag.NArg() > 0 || *listen != "" && *get != "":
		fmt.Fprintln(os.Stderr, "usage: http [-listen ADDRESS | -get URL]")
		os.Exit(2)
	case *listen != "":
		err = runServer(*listen, log.Default())
	case *get != "":
		err = runClient(os.Stdout, *get)
	default:
		err = runBoth(os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "http:", err)
		os.Exit(1)
	}
}
