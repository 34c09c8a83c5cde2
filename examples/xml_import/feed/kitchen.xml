<?xml version="1.0" encoding="UTF-8"?>
<products>
  <product sku="K-200"><name>Cafetière</name><price>24.90</price></product>
  <product sku="K-201"><name>Bread knife</name><price>18.00</price></product>
  <product sku="K-202"><name>Colander</name><price>9.95</price></product>
</products>
