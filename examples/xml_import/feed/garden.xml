<?xml version="1.0" encoding="UTF-8"?>
<products>
  <product sku="G-100"><name>Watering can</name><price>14.50</price></product>
  <product sku="G-101"><name>Spade &amp; fork set</name><price>39.00</price></product>
</products>
